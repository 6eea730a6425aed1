def pytest_configure(config):
    config.addinivalue_line("markers", "choice: the vendor does not state this; it is our choice")
