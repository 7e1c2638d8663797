"""RL fine-tuning of Kimi Linear for math reasoning.

`docs/api.md` lists the public interface. Every other name in this package is internal.
"""
