from semidet.cli import main

main()
