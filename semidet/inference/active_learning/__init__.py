"""Active learning: select the images to label next, with a detector or before any exists."""
