"""One module for each public function: it parses the options, opens the output, calls the lower layers and returns."""
