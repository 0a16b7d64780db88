#!/usr/bin/env python
from webapp.runtime.cli import main

if __name__ == "__main__":
    main()
