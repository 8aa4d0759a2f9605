mod accept;
mod simulation;
