from gradlens_otel.cli import main

main()
