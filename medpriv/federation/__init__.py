"""What a site does, what the coordinator does, and the messages between them."""
