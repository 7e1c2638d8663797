"""One file per operation: the GPU kernel beside its plain torch version. Internal."""
