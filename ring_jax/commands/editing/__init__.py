"""Changes to a trained run, which add, update, forget, upgrade, share and export have in common."""
