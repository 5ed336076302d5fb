"""What recurrent layers compute along each sequence of a pack: scans, short convolutions and gated norms."""
