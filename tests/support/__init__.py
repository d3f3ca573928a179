"""Independent references and random data, shared by the tests."""
