//! Builds the table, and finds duplicate matchers on the way.
//!
//! Every value gets a branch, even one that no connection can take. Two chains therefore reach the
//! end together exactly when their values intersect in every field, which is A36's duplicate.

use foldhash::HashMap;
use ipnet::IpNet;

use super::ranges::{Prefix, Ranges};
use super::table::{Edges, Next, Node, Table, Wildcard};
use super::{ChainMatch, MatchStep, Value};
use crate::limits::{Budget, Exceeded};

#[derive(Debug, PartialEq)]
pub(crate) enum BuildError {
    Duplicate { first: usize, second: usize },
    TooLarge(Exceeded),
}

impl Table {
    pub(crate) fn build(matchers: &[ChainMatch], size: Budget) -> Result<Self, BuildError> {
        let mut builder = Builder {
            matchers,
            size,
            nodes: Vec::new(),
            built: Default::default(),
        };
        let all: Vec<u32> = (0..).take(matchers.len()).collect();
        let root = builder.narrow(&all, 0)?;
        Ok(Self {
            nodes: builder.nodes,
            root,
        })
    }
}

struct Builder<'a> {
    matchers: &'a [ChainMatch],
    size: Budget,
    nodes: Vec<Node>,
    /// For each step, the node of each set of chains.
    built: [HashMap<Box<[u32]>, Next>; MatchStep::ALL.len()],
}

impl<'a> Builder<'a> {
    /// The subgraph that chooses among `chains`, from the step numbered `from` on.
    fn narrow(&mut self, chains: &[u32], from: usize) -> Result<Next, BuildError> {
        let matchers = self.matchers;
        // A step that none of these chains sets drops none of them, so it needs no node.
        let next_step = chains
            .iter()
            .filter_map(|&chain| matchers[chain as usize].next_step(from))
            .min();
        let Some(step) = next_step else {
            return match *chains {
                [] => Ok(Next::Miss),
                [chain] => Ok(Next::Chain(chain)),
                [first, second, ..] => Err(BuildError::Duplicate {
                    first: first as usize,
                    second: second as usize,
                }),
            };
        };
        if let Some(&next) = self.built[step as usize].get(chains) {
            return Ok(next);
        }

        let mut listed: Vec<(&'a Value, u32)> = Vec::new();
        let mut unset = Vec::new();
        for &chain in chains {
            let values = matchers[chain as usize].values(step);
            self.size
                .spend(values.len().max(1))
                .map_err(BuildError::TooLarge)?;
            if values.len() == 0 {
                unset.push(chain);
            }
            listed.extend(values.map(|value| (value, chain)));
        }
        listed.sort_unstable();

        let otherwise = self.narrow(&unset, step as usize + 1)?;
        let mut branches = Vec::new();
        let mut group = Vec::new();
        for same_value in listed.chunk_by(|a, b| a.0 == b.0) {
            group.clear();
            group.extend(same_value.iter().map(|&(_, chain)| chain));
            let (value, _) = same_value[0];
            let next = self.narrow(&group, step as usize + 1)?;
            branches.push((value, next));
        }

        let next = Next::Node(self.nodes.len() as u32);
        self.nodes.push(Node {
            step,
            edges: edges(step, &branches, otherwise),
            otherwise,
        });
        self.built[step as usize].insert(chains.into(), next);
        Ok(next)
    }
}

/// `branches` are sorted by value.
fn edges(step: MatchStep, branches: &[(&Value, Next)], otherwise: Next) -> Edges {
    match step {
        // A36: chains that set it take part in duplicate detection, but never match.
        MatchStep::DestinationPort => Edges::None,
        MatchStep::Destination | MatchStep::DirectSource | MatchStep::Source => {
            range_edges(branches, otherwise)
        }
        MatchStep::SourceType | MatchStep::SourcePort => number_edges(branches),
        MatchStep::ServerName | MatchStep::TransportProtocol | MatchStep::ApplicationProtocol => {
            name_edges(step, branches)
        }
    }
}

fn range_edges(branches: &[(&Value, Next)], otherwise: Next) -> Edges {
    let v4 = branches.iter().filter_map(|&(value, target)| match value {
        Value::Range(IpNet::V4(net)) => Some(Prefix {
            first: net.network().to_bits(),
            last: net.broadcast().to_bits(),
            target,
        }),
        _ => None,
    });
    let v6 = branches.iter().filter_map(|&(value, target)| match value {
        Value::Range(IpNet::V6(net)) => Some(Prefix {
            first: net.network().to_bits(),
            last: net.broadcast().to_bits(),
            target,
        }),
        _ => None,
    });
    Edges::Ranges {
        v4: Ranges::new(v4, otherwise),
        v6: Ranges::new(v6, otherwise),
    }
}

fn number_edges(branches: &[(&Value, Next)]) -> Edges {
    let numbers = branches.iter().filter_map(|&(value, next)| match *value {
        Value::Port(port) => Some((port, next)),
        Value::SameIpOrLoopback(same) => Some((u32::from(same), next)),
        _ => None,
    });
    Edges::Numbers(numbers.collect())
}

fn name_edges(step: MatchStep, branches: &[(&Value, Next)]) -> Edges {
    let mut exact = HashMap::default();
    let mut wildcards = HashMap::default();
    for &(value, next) in branches {
        let Value::Name(name) = value else { continue };
        if step == MatchStep::ServerName && name.starts_with('*') {
            wildcards.insert(Wildcard(name.clone()), next);
        } else {
            exact.insert(name.clone(), next);
        }
    }
    Edges::Names { exact, wildcards }
}
