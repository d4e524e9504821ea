from monteq.cli import main

main()
