"""Running the body of a resumable tool."""
