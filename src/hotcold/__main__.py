import sys

from hotcold.cli.main import main

sys.exit(main())
