"""File discovery, and decoding of images, videos and text documents."""
