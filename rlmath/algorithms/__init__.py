"""Advantages and losses: tensors in, tensors out. Internal, but for `AdvantageInputs` and `LossInputs`."""
