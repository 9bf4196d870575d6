from rvit_deploy.cli import main

main()
