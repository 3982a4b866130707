"""One `SampleSource` for each data format."""
