from nin_keras.cli.main import run_cli

run_cli()
