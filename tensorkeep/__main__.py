from tensorkeep.tools.cli import main

main()
