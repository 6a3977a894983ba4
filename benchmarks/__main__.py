from benchmarks import conditions

if __name__ == "__main__":
    conditions.level()

    from benchmarks.runner import main

    main()
