"""The way in for a user's own TE function or Relax module."""
