"""Whether a waiting request may start: the room for it, and whether this engine may compute what it lacks."""
