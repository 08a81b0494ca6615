def pytest_addoption(parser):
    parser.addoption(
        "--every-case",
        action="store_true",
        help="draw calls from every conformance case, and not from one for each op",
    )
