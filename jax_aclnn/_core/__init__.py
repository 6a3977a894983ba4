"""What every operator shares: its base class, its three primitives and their rules."""
