"""The way from the arguments of a public function to a primitive."""
