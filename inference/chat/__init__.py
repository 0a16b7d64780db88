"""Between structured messages and the text that a chat model reads and writes. Nothing here needs torch."""
