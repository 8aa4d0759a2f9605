//! `check`: the verdict that a server would give each resource.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use xds_listener::tooling::{self, Accepted, RecordedNack};
use xds_listener::{Bootstrap, Resource, RouteConfiguration, Validator};

use crate::Result;
use crate::output::{self, Table, Tone};

/// Says ACK or NACK for each resource in some files, and why
///
/// Exits with 0 if all would be accepted, 1 if not, and 2 if the input cannot be read.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  xds-listener check listener.yaml routes.yaml --bootstrap bootstrap.json --listen 0.0.0.0:50051"
)]
pub(crate) struct Args {
    /// Resources in proto JSON or YAML, a static Envoy configuration, or an admin or CSDS dump
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The server's bootstrap. Without it, certificate provider names are not checked
    #[arg(long, value_name = "FILE")]
    bootstrap: Option<PathBuf>,
    /// The address that the server binds
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Accept the tls_inspector listener filter, as a server with that option does
    #[arg(long)]
    tls_inspector: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What some files hold.
pub(crate) struct Files {
    pub(crate) judged: Vec<Judged>,
    nacks: Vec<RecordedNack>,
}

/// A resource, where it is from, and its verdict.
pub(crate) struct Judged {
    pub(crate) file: String,
    pub(crate) resource: Resource,
    pub(crate) verdict: std::result::Result<Accepted, String>,
}

#[derive(Serialize)]
struct Report<'a> {
    file: &'a str,
    type_url: &'a str,
    name: &'a str,
    verdict: &'static str,
    error: Option<&'a str>,
    warnings: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let bootstrap = args
        .bootstrap
        .as_ref()
        .map(Bootstrap::from_file)
        .transpose()?;
    let expected_name = bootstrap
        .as_ref()
        .zip(args.listen)
        .map(|(bootstrap, listen)| bootstrap.listener_name(listen))
        .transpose()?;
    let Files { judged, nacks } = judge_files(
        &args.files,
        &tooling::validator(bootstrap.as_ref(), args.tls_inspector),
    )?;
    let routes = valid_routes(&judged);
    repeated_routes(&routes)
        .iter()
        .for_each(|problem| output::complain("warning", problem));
    let reports = judged.iter().map(
        |Judged {
             file,
             resource,
             verdict,
         }| {
            let (word, warnings) = match verdict {
                Err(_) => ("NACK", Vec::new()),
                Ok(Accepted::Ignored) => ("IGNORED", Vec::new()),
                Ok(Accepted::Routes(routes)) => ("ACK", routes.warnings()),
                Ok(Accepted::Listener(listener)) => {
                    let mut warnings = listener.warnings();
                    warnings.extend(
                        tooling::route_problems(listener, &routes)
                            .iter()
                            .map(|why| format!("RPCs would fail: {why}")),
                    );
                    let mismatch = args
                        .listen
                        .and_then(|listen| tooling::check_address(listener, listen).err());
                    warnings
                        .extend(mismatch.map(|why| format!("the server would not serve: {why}")));
                    let other_name = expected_name.iter().filter(|name| {
                        tooling::canonical_name(name) != tooling::canonical_name(listener.name())
                    });
                    warnings.extend(other_name.map(|name| {
                        format!("with this bootstrap the server asks for {name:?} instead")
                    }));
                    ("ACK", warnings)
                }
            };
            let error = verdict.as_ref().err().map(String::as_str);
            Report {
                file,
                type_url: resource.type_url(),
                name: resource.name(),
                verdict: word,
                error,
                warnings,
            }
        },
    );
    let reports: Vec<_> = reports.collect();
    let accepted = reports.iter().all(|report| report.error.is_none());
    if args.json {
        output::print_json(
            &serde_json::json!({"accepted": accepted, "resources": reports, "recorded_nacks": nacks}),
        )?;
    } else {
        print_table(&reports)?;
    }
    Ok(if accepted {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn print_table(reports: &[Report<'_>]) -> std::io::Result<()> {
    let mut table = Table::default();
    for report in reports {
        let tone = if report.error.is_some() {
            Tone::Bad
        } else {
            Tone::Good
        };
        table.row(
            tone,
            &[
                report.verdict,
                output::short_type(report.type_url),
                report.name,
                report.file,
            ],
        );
        report
            .error
            .iter()
            .for_each(|error| table.row(Tone::Bad, &["  because", error]));
        report
            .warnings
            .iter()
            .for_each(|warning| table.row(Tone::Doubtful, &["  warning", warning]));
    }
    table.print()
}

/// Warns of each rejection that a dump records, since what it holds is then not the newest.
pub(crate) fn judge_files(paths: &[PathBuf], validator: &Validator) -> Result<Files> {
    let mut files = Files {
        judged: Vec::new(),
        nacks: Vec::new(),
    };
    for path in paths {
        let found = tooling::read_resources(path)?;
        let source = path.display().to_string();
        for RecordedNack {
            name,
            version,
            details,
        } in &found.nacks
        {
            output::complain(
                "warning",
                &format!("{source} records a NACK of {name:?}, version {version:?}: {details}"),
            );
        }
        files
            .judged
            .extend(judge(&source, found.resources, validator));
        files.nacks.extend(found.nacks);
    }
    if files
        .judged
        .iter()
        .all(|one| matches!(one.verdict, Ok(Accepted::Ignored)))
    {
        return Err("the files hold no Listener and no RouteConfiguration".into());
    }
    Ok(files)
}

/// One source stands for one response, in which a name may not repeat.
pub(crate) fn judge(source: &str, resources: Vec<Resource>, validator: &Validator) -> Vec<Judged> {
    let key = |resource: &Resource| {
        (
            resource.type_url().to_owned(),
            tooling::canonical_name(resource.name()),
        )
    };
    let mut counts = HashMap::<_, usize>::new();
    resources
        .iter()
        .for_each(|resource| *counts.entry(key(resource)).or_default() += 1);
    let judge_one = |resource: Resource| {
        let verdict = match tooling::validate(&resource, validator) {
            Ok(Accepted::Listener(_) | Accepted::Routes(_)) if counts[&key(&resource)] > 1 => {
                Err("its name is given twice".into())
            }
            verdict => verdict.map_err(|error| error.to_string()),
        };
        Judged {
            file: source.into(),
            resource,
            verdict,
        }
    };
    resources.into_iter().map(judge_one).collect()
}

pub(crate) fn valid_routes(judged: &[Judged]) -> Vec<RouteConfiguration> {
    let routes = judged.iter().filter_map(|one| match &one.verdict {
        Ok(Accepted::Routes(routes)) => Some(routes.clone()),
        _ => None,
    });
    routes.collect()
}

/// Files can be checked together that no one server could use together.
pub(crate) fn repeated_routes(routes: &[RouteConfiguration]) -> Option<String> {
    let mut names = HashSet::new();
    let repeated = routes
        .iter()
        .find(|routes| !names.insert(tooling::canonical_name(routes.name())))?;
    Some(format!(
        "several files have a route configuration named {:?}",
        repeated.name()
    ))
}
