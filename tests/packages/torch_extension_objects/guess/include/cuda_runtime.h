#error this header is from the toolkit that torch guessed
