//! Replays the fuzzer's seeds, and the inputs that it has found faults with.

#[test]
fn seeds_are_accepted_and_findings_no_longer_fail() {
    for (name, target) in crate::fuzz_targets::ALL {
        let mut seeds = 0;
        for entry in std::fs::read_dir(format!("tests/fixtures/fuzz/{name}"))
            .unwrap()
            .map(Result::unwrap)
        {
            let (is_accepted, is_seed) = (
                target(&std::fs::read(entry.path()).unwrap()),
                entry.file_name().to_string_lossy().starts_with("seed"),
            );
            assert!(is_accepted || !is_seed, "{:?}", entry.path());
            seeds += usize::from(is_seed);
        }
        assert!(seeds > 0, "{name}");
    }
}
