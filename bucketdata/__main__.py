import sys

from bucketdata.cli.main import main

sys.exit(main())
