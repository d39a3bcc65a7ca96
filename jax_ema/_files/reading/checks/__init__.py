"""What the values say against a decision. A check refuses, and never chooses among copies."""
