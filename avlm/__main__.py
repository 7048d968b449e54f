from avlm.cli import main

main()
