//! `status`: the state of each resource in a live server.

use std::process::ExitCode;

use envoy_types::pb::envoy::admin::v3::ClientResourceStatus;
use envoy_types::pb::envoy::service::status::v3::ClientConfig;
use serde::Serialize;

use crate::output::{self, Table, Tone};
use crate::{Result, csds};

/// Shows each resource's state, version, age and last error, from any gRPC server with CSDS
#[derive(clap::Args)]
#[command(after_help = "Example:\n  xds-listener status 127.0.0.1:50052")]
pub(crate) struct Args {
    /// The server's plaintext admin port, as HOST:PORT or unix:PATH
    address: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Client {
    node: String,
    scope: String,
    resources: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    type_url: String,
    name: String,
    state: &'static str,
    version: Option<String>,
    age_seconds: Option<u64>,
    error: Option<String>,
    rejected_version: Option<String>,
}

pub(crate) async fn run(args: &Args) -> Result<ExitCode> {
    let configs = csds::fetch(&args.address).await?;
    let clients: Vec<_> = configs.into_iter().map(summarise).collect();
    if args.json {
        output::print_json(&serde_json::json!({"clients": clients}))?;
    } else {
        print_table(&clients)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn summarise(config: ClientConfig) -> Client {
    let now = jiff::Timestamp::now().as_second();
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let entries = config.generic_xds_configs.into_iter().map(|entry| {
        let failure = entry.error_state.unwrap_or_default();
        // grpc-go gives a resource that it never received a time before 1970.
        let updated = entry.last_updated.filter(|time| time.seconds > 0);
        Entry {
            state: ClientResourceStatus::try_from(entry.client_status)
                .map_or("UNKNOWN", |state| state.as_str_name()),
            age_seconds: updated.map(|time| now.saturating_sub(time.seconds).max(0).unsigned_abs()),
            version: given(entry.version_info),
            error: given(failure.details),
            rejected_version: given(failure.version_info),
            type_url: entry.type_url,
            name: entry.name,
        }
    });
    let mut resources: Vec<_> = entries.collect();
    resources.sort_by(|a, b| (&a.type_url, &a.name).cmp(&(&b.type_url, &b.name)));
    Client {
        node: config.node.unwrap_or_default().id,
        scope: config.client_scope,
        resources,
    }
}

fn print_table(clients: &[Client]) -> std::io::Result<()> {
    let mut table = Table::default();
    if clients.is_empty() {
        table.row(Tone::Doubtful, &["The server has no xDS client."]);
    }
    for client in clients {
        let title = format!("Node {:?}, scope {:?}", client.node, client.scope);
        table.row(Tone::Plain, &[&title]);
        let headings = ["STATE", "TYPE", "NAME", "VERSION", "AGE", "LAST ERROR"];
        table.row(Tone::Plain, &headings);
        for entry in &client.resources {
            add_entry_row(&mut table, entry);
        }
    }
    table.print()
}

fn add_entry_row(table: &mut Table, entry: &Entry) {
    let tone = match entry.state {
        "ACKED" => Tone::Good,
        "REQUESTED" => Tone::Doubtful,
        _ => Tone::Bad,
    };
    let kind = output::short_type(&entry.type_url);
    let version = entry.version.as_deref().unwrap_or("-");
    let age = entry.age_seconds.map_or("-".into(), age);
    let error = entry.error.as_deref().unwrap_or("-");
    table.row(
        tone,
        &[entry.state, kind, &entry.name, version, &age, error],
    );
}

fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
