//! Collects the figures of all rounds, and prints them as Markdown tables.

use crate::Figures;
use crate::rows::{Base, Target};
use crate::server::Kind;

pub(crate) struct Report(Vec<Sample>);

struct Sample {
    row: &'static str,
    measure: &'static str,
    kind: Kind,
    value: f64,
}

impl Report {
    pub(crate) fn begin() -> Self {
        println!("| Work | Measure | xds-listener | grpc-go | plain tonic | ÷ grpc-go | ÷ tonic |");
        println!("|---|---|--:|--:|--:|--:|--:|");
        Self(Vec::new())
    }

    pub(crate) fn add(&mut self, row: &'static str, kind: Kind, figures: Figures) {
        self.0
            .extend(figures.into_iter().map(|(measure, value)| Sample {
                row,
                measure,
                kind,
                value,
            }));
    }

    pub(crate) fn print_row(&self, row: &str) {
        let mut measures = Vec::new();
        for Sample { measure, .. } in self.0.iter().filter(|sample| sample.row == row) {
            measures.extend((!measures.contains(measure)).then_some(*measure));
        }
        for measure in measures {
            let [ours, go, tonic] =
                [Kind::Ours, Kind::Go, Kind::Tonic].map(|kind| self.rounds(row, measure, kind));
            let cells = [
                &ours,
                &go,
                &tonic,
                &ratios(&ours, &go),
                &ratios(&ours, &tonic),
            ];
            println!(
                "| {row} | {measure} | {} |",
                cells
                    .map(|values| median(values).map_or_else(String::new, digits))
                    .join(" | ")
            );
        }
    }

    /// Leaves out the targets whose rows did not run.
    pub(crate) fn print_targets(&self, targets: &[Target]) {
        println!("\n| Target | At most | Median | Range of the rounds | |\n|---|--:|--:|--:|---|");
        for &Target {
            row,
            measure,
            base,
            most,
        } in targets
        {
            let ours = self.rounds(row, measure, Kind::Ours);
            let (values, unit) = match base {
                Base::None => (ours, measure.to_owned()),
                Base::Peer(kind) => (
                    ratios(&ours, &self.rounds(row, measure, kind)),
                    format!("{measure} ÷ {kind}"),
                ),
                Base::Row(other) => (
                    ratios(&ours, &self.rounds(other, measure, Kind::Ours)),
                    format!("{measure} ÷ {other}"),
                ),
            };
            let Some(median) = median(&values) else {
                continue;
            };
            let [low, high] =
                [f64::min, f64::max].map(|pick| digits(values.iter().copied().fold(median, pick)));
            let verdict = if median <= most { "met" } else { "**missed**" };
            println!(
                "| {row}: {unit} | {most} | {} | {low} to {high} | {verdict} |",
                digits(median)
            );
        }
    }

    fn rounds(&self, row: &str, measure: &str, kind: Kind) -> Vec<f64> {
        let samples = self
            .0
            .iter()
            .filter(|sample| (sample.row, sample.measure, sample.kind) == (row, measure, kind));
        samples.map(|sample| sample.value).collect()
    }
}

/// Round by round, so that the machine's drift cancels out.
fn ratios(ours: &[f64], theirs: &[f64]) -> Vec<f64> {
    ours.iter()
        .zip(theirs)
        .map(|(ours, theirs)| ours / theirs)
        .filter(|ratio| ratio.is_finite())
        .collect()
}

fn median(values: &[f64]) -> Option<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// At least three significant ones.
fn digits(value: f64) -> String {
    let decimals = if value == 0.0 {
        0.0
    } else {
        2.0 - value.abs().log10().floor()
    };
    format!("{value:.*}", decimals.max(0.0) as usize)
}
