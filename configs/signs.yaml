# For classes that differ by left and right.
flip: false
