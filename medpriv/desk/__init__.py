"""The page on which a hospital's operator decides requests, and sees what was spent."""
