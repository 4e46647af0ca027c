def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tensor tests run, such as cuda")
