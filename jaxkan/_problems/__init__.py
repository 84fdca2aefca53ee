"""What is minimised: losses, penalties, and their derivatives on a table or a stream."""
