//! `echo_server` side by side with the same server on grpc-go, and with plain tonic.
//!
//! `cargo bench --bench peers [-- WORD...]` runs the rows whose names have one of the words. It
//! needs Linux, two cores, `taskset` and Go, and valgrind for the rows that count instructions.
//! `ROUNDS` sets the number of rounds; the default is 5.

#[allow(dead_code)]
#[path = "../../tests/suite/support/client.rs"]
mod client;
#[path = "../../examples/support/echo.rs"]
mod echo;
mod listeners;
mod load;
mod lookup;
mod report;
mod rows;
mod server;
mod trials;

use std::time::Duration;

use report::Report;
use rows::{Row, Work};
use server::{Kind, Programs};

type Result<T> = std::result::Result<T, client::Failure>;
/// What one run measured: each quantity's name and value.
type Figures = Vec<(&'static str, f64)>;

/// A shared machine's speed drifts within a second, so servers under load take short turns.
const TURN: Duration = Duration::from_millis(60);
const TURNS: usize = 20;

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
    let words: Vec<_> = arguments
        .iter()
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    let rounds = std::env::var("ROUNDS")
        .map_or(Ok(5), |rounds| rounds.parse())
        .map_err(|e| format!("ROUNDS: {e}"))?;
    let mut groups = rows::groups();
    for group in &mut groups {
        group.retain(|row| words.is_empty() || words.iter().any(|word| row.name.contains(*word)));
    }
    if groups.iter().all(Vec::is_empty) {
        return Err(format!("no row has any of {words:?} in its name").into());
    }
    let programs = Programs::build()?;
    if groups
        .iter()
        .flatten()
        .any(|row| matches!(row.work, Work::Lookup(_)))
    {
        lookup::build_go(&programs)?;
    }
    server::pin_self()?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let mut report = Report::begin();
    for group in &groups {
        // Counts of instructions hardly vary, and are slow to take.
        let rounds = if group
            .iter()
            .all(|row| matches!(row.work, Work::Instructions(_)))
        {
            1
        } else {
            rounds
        };
        for round in 0..rounds {
            runtime.block_on(run_round(group, round, &programs, &mut report))?;
        }
        group.iter().for_each(|row| report.print_row(row.name));
    }
    report.print_targets(&rows::targets());
    Ok(())
}

/// Measures each server of each row once, all of them fresh. Another one goes first in each round.
async fn run_round(
    group: &[Row],
    round: usize,
    programs: &Programs,
    report: &mut Report,
) -> Result<()> {
    let runs: Vec<_> = group
        .iter()
        .flat_map(|row| row.kinds.iter().map(move |&kind| (row, kind)))
        .collect();
    let blame = |row: &Row, kind: Kind, error| format!("{}, {kind:?}: {error}", row.name);
    let mut loaded = Vec::new();
    for &(row, kind) in runs.iter().cycle().skip(round).take(runs.len()) {
        let figures = match row.work {
            Work::Lookup(chains) => lookup::measure(kind, chains, programs),
            Work::Trial(trial) => trial.run(kind, programs).await,
            Work::Instructions(load) => load.count_instructions(kind, programs).await,
            Work::Load(load) => {
                loaded.push((
                    row,
                    kind,
                    load.start(kind, programs)
                        .await
                        .map_err(|error| blame(row, kind, error))?,
                ));
                continue;
            }
        };
        report.add(
            row.name,
            kind,
            figures.map_err(|error| blame(row, kind, error))?,
        );
    }
    for _ in 0..TURNS {
        // So that no server always inherits the same neighbour's leftovers in the kernel.
        fastrand::shuffle(&mut loaded);
        for (row, kind, run) in &mut loaded {
            run.take_turn(TURN)
                .await
                .map_err(|error| blame(row, *kind, error))?;
        }
    }
    for (row, kind, run) in loaded {
        report.add(row.name, kind, run.figures()?);
    }
    Ok(())
}
