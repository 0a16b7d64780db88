from webapp.runtime.cli import main

main()
