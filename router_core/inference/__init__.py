"""Route prompts and generate replies in this process."""
