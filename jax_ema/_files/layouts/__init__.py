"""The table of layouts: how each known project arranges a checkpoint, for reading and writing."""
