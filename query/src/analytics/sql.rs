//! A question as SQL over `instructions`, for the store.

use itertools::Itertools;
use slotflow_chain::Slot;

use super::question::PERCENTS;
use super::rollups::Survey;
use super::{
    Column, Dimension, Filters, Grouping, Key, MOST_GROUPS, Measure, Metric, Place, Record, Rows,
};

pub(super) const RECORDS: &str = "instructions WHERE instruction_type IS NOT NULL";
/// The column of each measure, and of each dimension that is text.
pub(super) const MEASURES: [&str; 3] =
    ["transaction_fee", "transaction_compute_units", "account_count"];
pub(super) const TEXTS: [&str; 3] = ["protocol", "program_id", "instruction_type"];

fn text(value: &str) -> String {
    format!("'{}'", value.replace('\'', "''"))
}

fn number(value: u64) -> String {
    format!("CAST({value} AS BIGINT UNSIGNED)")
}

fn one_of<'v>(column: &str, values: impl IntoIterator<Item = &'v String>) -> String {
    match values.into_iter().map(|value| text(value)).join(", ") {
        list if list.is_empty() => " AND false".into(),
        list => format!(" AND {column} IN ({list})"),
    }
}

fn contains(column: &str, pattern: &str) -> String {
    format!("{column} LIKE {}", text(&format!("%{}%", pattern.replace('\\', "\\\\"))))
}

/// The records that meet the filters that are no keys of a rollup. `transactions` has more
/// conditions for that table, from `AND` on.
pub(super) fn narrowed(filters: &Filters, transactions: &str) -> String {
    let mut sql = filters.log_pattern.as_ref().map_or(RECORDS.into(), |pattern| {
        let logged = format!("{}{transactions}", contains("failure_log", pattern));
        let logged = format!(
            "(SELECT slot AS its_slot, tx_index AS its_index FROM transactions WHERE {logged})"
        );
        RECORDS.replace(
            " WHERE",
            &format!(" JOIN {logged} ON slot = its_slot AND tx_index = its_index WHERE"),
        )
    });
    let spans = [filters.fees, filters.compute_units, filters.accounts];
    for (column, span) in MEASURES.into_iter().zip(spans) {
        sql.extend(span.map(|span| within(column, span)));
    }
    let errors = filters.error_pattern.as_ref();
    sql.extend(errors.map(|pattern| format!(" AND {}", contains("transaction_error", pattern))));
    sql
}

fn within(column: &str, (least, most): (u64, u64)) -> String {
    let from = (least > 0).then(|| format!(" AND {column} >= {}", number(least)));
    let to = (most < u64::MAX).then(|| format!(" AND {column} <= {}", number(most)));
    from.into_iter().chain(to).collect()
}

/// From the table's name to the end of the `WHERE`.
pub(super) fn records(filters: &Filters, survey: Option<&Survey>) -> String {
    let mut of_both = filters.slots.map(|slots| within("slot", slots)).unwrap_or_default();
    if filters.days.is_some() {
        let at = |second: i64| format!("arrow_cast({second}000, 'Timestamp(ms, \"UTC\")')");
        // Block times are from 1970 to 2286, and other times may not fit a comparison.
        let (first, last) = filters.bounds().times.into_inner();
        let [first, end] = [first, last + 1].map(|second| at(second.clamp(0, 9_000_000_000)));
        of_both += &format!(" AND block_time >= {first} AND block_time < {end}");
    }
    if !filters.signatures.is_empty() {
        of_both += &one_of("signature", &filters.signatures);
    }
    let mut sql = narrowed(filters, &of_both) + &of_both;
    if !filters.protocols.is_empty() {
        sql += &one_of("protocol", &filters.protocols);
    }
    // Programs are in the index, and protocols are not.
    match survey.filter(|_| !filters.protocols.is_empty()) {
        Some(survey) => sql += &one_of("program_id", survey.programs.iter().map(|[_, id]| id)),
        None if filters.programs.is_empty() => {}
        None => sql += &one_of("program_id", &filters.programs),
    }
    match survey.and_then(|survey| survey.types.as_ref()) {
        _ if filters.types.is_empty() => {}
        Some(types) => sql += &one_of("instruction_type", types),
        None => sql += &one_of("lower(instruction_type)", &filters.types),
    }
    sql.extend(
        filters.success.map(|success| if success { " AND success" } else { " AND NOT success" }),
    );
    sql.extend(filters.top_level_only.then_some(" AND is_top_level"));
    sql
}

/// The bit of `firsts` by which the store can take each transaction once.
pub(super) fn first_bit(
    filters: &Filters,
    grouping: &Grouping,
    survey: Option<&Survey>,
) -> Option<u8> {
    let types = survey.and_then(|survey| survey.types.as_ref());
    let has_one_spelling = filters.types.is_empty()
        || grouping.has(Dimension::InstructionType)
        || types.is_some_and(|types| types.len() < 2);
    grouping.first_bit(filters, survey.map(|it| &it.programs[..])).filter(|_| has_one_spelling)
}

/// Its columns are the texts that it groups by, a `time` in each group, and the parts of its figures.
pub(super) fn groups(filters: &Filters, grouping: &Grouping, survey: Option<&Survey>) -> String {
    let texts = grouping.by.iter().filter_map(|&by| TEXTS.get(by as usize).copied()).collect_vec();
    let times = grouping.by.iter().filter_map(|by| match by {
        Dimension::Hour => Some("date_part('hour', block_time)"),
        Dimension::DayOfWeek => Some("date_part('dow', block_time)"),
        Dimension::CalendarHour => Some("date_trunc('hour', block_time)"),
        Dimension::Date => Some("date_trunc('day', block_time)"),
        // 1970 began on a Thursday.
        Dimension::Week => Some("(to_unixtime(block_time) + 4 * 86400) / (7 * 86400)"),
        Dimension::Month => Some("date_trunc('month', block_time)"),
        _ => None,
    });
    let keys = texts.iter().copied().chain(times).collect_vec();
    let (mut rows, mut count, mut once) = (records(filters, survey), "count(*)", String::new());
    match first_bit(filters, grouping, survey) {
        _ if !grouping.counts_transactions() => {}
        Some(bit) => {
            once = format!(" FILTER (WHERE (firsts & CAST({bit} AS TINYINT UNSIGNED)) > 0)")
        }
        None => {
            let same = ["block_time", MEASURES[0], MEASURES[1], "transaction_error"];
            let same = same.map(|column| format!("min({column}) AS {column}")).join(", ");
            let texts: String = texts.iter().map(|column| format!("{column}, ")).collect();
            count = "sum(records)";
            rows = format!(
                "(SELECT {texts}{same}, count(*) AS records, CAST(sum(account_count) AS BIGINT) AS \
                 account_count FROM {rows} GROUP BY {texts}slot, tx_index)"
            );
        }
    }
    let mut columns = texts.iter().map(|&column| column.to_owned()).collect_vec();
    columns.push(format!("{count} AS records"));
    columns
        .extend((keys.len() > texts.len()).then(|| "to_unixtime(min(block_time)) AS time".into()));
    columns
        .extend(grouping.counts_transactions().then(|| format!("count(*){once} AS transactions")));
    columns.extend(grouping.with_error.then(|| "min(transaction_error) AS error".into()));
    for metric in &grouping.metrics {
        let (call, filter, measure) = match *metric {
            Metric::Count | Metric::TransactionCount => continue,
            Metric::Sum(it @ Measure::AccountsCount) | Metric::Avg(it @ Measure::AccountsCount) => {
                ("sum(#)".into(), "", it)
            }
            Metric::Sum(it) | Metric::Avg(it) => ("sum(#)".into(), &*once, it),
            Metric::Min(it) => ("min(#)".into(), "", it),
            Metric::Max(it) => ("max(#)".into(), "", it),
            Metric::Percentile(percent, it) if PERCENTS.contains(&percent) => {
                (format!("percentile_cont(CAST(# AS DOUBLE), 0.{percent})"), &*once, it)
            }
            Metric::Percentile(..) => continue,
        };
        let (call, name) = (call.replace('#', MEASURES[measure as usize]), part_of(*metric));
        columns.push(format!("{call}{filter} AS \"{name}\""));
    }
    let by = if keys.is_empty() { String::new() } else { format!(" GROUP BY {}", keys.join(", ")) };
    format!(
        "SELECT {} FROM {rows}{by} LIMIT {}",
        columns.iter().unique().join(", "),
        MOST_GROUPS + 1
    )
}

/// The metric that the store is asked for in its place.
pub(super) fn part_of(metric: Metric) -> Metric {
    if let Metric::Avg(measure) = metric { Metric::Sum(measure) } else { metric }
}

/// The conditions and clauses that leave some rows, in an order by the first `width` of its columns.
fn first_rows(rows: &Rows, width: usize) -> String {
    let sorted = rows.by.map(|column| match column {
        Column::Number(measure) => MEASURES[measure as usize],
        Column::Protocol => TEXTS[0],
        Column::Program => TEXTS[1],
        Column::Type => TEXTS[2],
    });
    let places = ["slot", "signature", "tx_index", "ordinal"].into_iter().take(width);
    let (order, mut sql) = (sorted.into_iter().chain(places).collect_vec(), String::new());
    for (place, is_above) in rows.between.iter().zip([rows.is_ascending, !rows.is_ascending]) {
        let Some(Place(key, slot, signature, [index, ordinal])) = place else { continue };
        let key = sorted.map(|_| match key {
            Key::Null => "NULL".into(),
            Key::Number(value) => number(*value),
            Key::Text(value) => text(value),
        });
        let rest = [number(*slot), text(signature), index.to_string(), ordinal.to_string()];
        let sign = if is_above { '>' } else { '<' };
        let pairs = order.iter().zip(key.into_iter().chain(rest)).collect_vec();
        sql += " AND ";
        sql += &pairs.iter().rev().fold("false".to_owned(), |tie, (column, value)| {
            format!("({column} {sign} {value} OR ({column} = {value} AND {tie}))")
        });
    }
    let direction = if rows.is_ascending { "ASC" } else { "DESC" };
    let order = order.iter().map(|column| format!("{column} {direction}")).join(", ");
    format!("{sql} ORDER BY {order} LIMIT {} OFFSET {}", rows.take, rows.skip)
}

/// With those of their cursors, every slot that has one of some rows. It reads no signature.
pub(super) fn slots(filters: &Filters, rows: &Rows, survey: Option<&Survey>) -> String {
    let all = Rows { skip: 0, take: rows.skip + rows.take, ..rows.clone() };
    format!("SELECT slot FROM {}{}", records(filters, survey), first_rows(&all, 1))
}

/// Its columns are those of a [`Record`].
pub(super) fn rows(
    filters: &Filters,
    rows: &Rows,
    survey: Option<&Survey>,
    slots: Option<Vec<Slot>>,
) -> String {
    let only = slots.map(|slots| match slots.iter().copied().minmax().into_option() {
        None => " AND false".into(),
        Some(ends) if rows.by.is_none() => within("slot", ends),
        Some(_) => format!(" AND slot IN ({})", slots.iter().unique().join(", ")),
    });
    format!(
        "SELECT slot, tx_index, ordinal, signature, to_unixtime(block_time) AS time, {}, success, {}, \
         transaction_error{} FROM {}{}{}",
        TEXTS.join(", "),
        MEASURES.join(", "),
        if rows.with_data { ", data" } else { "" },
        records(filters, survey),
        only.unwrap_or_default(),
        first_rows(rows, usize::MAX),
    )
}

/// The logs of the transactions of some records.
pub(super) fn logs(records: &[Record]) -> String {
    let slots = records.iter().map(|record| record.slot).minmax().into_option().unwrap_or_default();
    let signatures = one_of("signature", records.iter().map(|record| &record.signature).unique());
    let slots = within("slot", slots);
    format!("SELECT slot, tx_index, failure_log FROM transactions WHERE true{slots}{signatures}")
}
