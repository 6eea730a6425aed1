"""For testing programs and libraries that use the ailia API."""
