//! `echo_server` side by side with the same server on grpc-go, and with plain tonic.
//!
//! `cargo bench --bench peers [-- WORD...]` runs the rows whose names have one of the words. It
//! needs Linux, two cores, `taskset` and Go. `ROUNDS` sets the number of rounds; the default is 5.

#[allow(dead_code)]
#[path = "../../tests/suite/support/client.rs"]
mod client;
#[path = "../../examples/support/echo.rs"]
mod echo;
mod lookup;
mod server;
mod workloads;

use std::collections::BTreeMap;

use server::{Kind, Programs};

type Result<T> = std::result::Result<T, client::Failure>;
/// What one run measured: each quantity's name and value.
type Figures = Vec<(&'static str, f64)>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, address] = &arguments[..]
        && flag == "--listen"
    {
        return server::plain_tonic(address.parse()?);
    }
    // `cargo test --benches` passes no `--bench`.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let words: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    let is_wanted = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(*word));
    let rounds = std::env::var("ROUNDS").map_or(Ok(5), |rounds| rounds.parse())?;
    let programs = Programs::build()?;
    let go_lookup = is_wanted("lookup").then(|| lookup::build_go(&programs)).transpose()?;
    server::pin_self()?;

    println!(
        "| Work | Measure | xds-listener | grpc-go | plain tonic | ÷ grpc-go | ÷ tonic |\n|---|---|--:|--:|--:|--:|--:|"
    );
    if let Some(go) = go_lookup {
        for chains in [1, 100, 10_000, 100_000] {
            let kinds: &[_] = if chains > 10_000 { &[Kind::Ours] } else { &[Kind::Ours, Kind::Go] };
            compare(&format!("lookup among {chains}"), kinds, rounds, |kind| lookup::measure(kind, chains, &go))?;
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for (name, kinds, workload) in workloads::all().into_iter().filter(|row| is_wanted(row.0)) {
        compare(name, kinds, rounds, |kind| runtime.block_on(workload.run(kind, &programs)))?;
    }
    Ok(())
}

/// Runs the servers in alternation. A ratio is the median of the rounds' own ratios, so that the
/// machine's drift cancels out.
fn compare(name: &str, kinds: &[Kind], rounds: usize, mut measure: impl FnMut(Kind) -> Result<Figures>) -> Result<()> {
    let (mut samples, mut measures) = (BTreeMap::<_, Vec<f64>>::new(), Vec::new());
    for round in 0..rounds {
        for &kind in kinds.iter().cycle().skip(round).take(kinds.len()) {
            let figures = measure(kind).map_err(|error| format!("{name}, {kind:?}: {error}"))?;
            measures = figures.iter().map(|figure| figure.0).collect();
            figures.into_iter().for_each(|(measure, value)| samples.entry((measure, kind)).or_default().push(value));
        }
    }
    for measure in measures {
        let of = |kind| samples.get(&(measure, kind)).cloned().unwrap_or_default();
        let ratio = |kind| of(Kind::Ours).iter().zip(of(kind)).map(|(ours, theirs)| ours / theirs).collect();
        let cells = [of(Kind::Ours), of(Kind::Go), of(Kind::Tonic), ratio(Kind::Go), ratio(Kind::Tonic)].map(median);
        println!("| {name} | {measure} | {} |", cells.join(" | "));
    }
    Ok(())
}

/// To three significant digits.
fn median(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    match values.get(values.len() / 2) {
        Some(0.0) => "0".into(),
        Some(value) if value.is_finite() => {
            format!("{value:.*}", (2.0 - value.abs().log10().floor()).max(0.0) as usize)
        }
        _ => String::new(),
    }
}
