"""The parts of OpenAI's API that keep things: files, fine-tuning jobs and stored completions."""
