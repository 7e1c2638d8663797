"""Internal. `rlmath probe`: KDA, GDN and Mamba2 on Palindrome, MQAR and Stack."""
