"""The one loop, and the small trainers that say what each method does in it."""
