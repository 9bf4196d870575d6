"""From packets to timed frames, and to the samples that rows need."""
