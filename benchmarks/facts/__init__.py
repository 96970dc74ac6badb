"""The generated-facts benchmark: RING's ablations, RL against more SFT, and a capacity curve."""
