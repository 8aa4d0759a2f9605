//! Replays the fuzzer's seeds, and the inputs that it has found faults with.

#[test]
fn seeds_are_accepted_and_findings_no_longer_fail() {
    for (name, target) in crate::fuzz_targets::ALL {
        let mut seeds = 0;
        let entries = std::fs::read_dir(format!("tests/fixtures/fuzz/{name}")).unwrap();
        for entry in entries.map(Result::unwrap) {
            let input = std::fs::read(entry.path()).unwrap();
            let is_accepted = target(&input);
            let is_seed = entry.file_name().to_string_lossy().starts_with("seed");
            assert!(is_accepted || !is_seed, "{:?}", entry.path());
            seeds += usize::from(is_seed);
        }
        assert!(seeds > 0, "{name}");
    }
}
