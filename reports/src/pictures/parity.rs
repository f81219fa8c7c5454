//! Cases against backends and transports. Those that failed come first, with room to say where.

use super::phrases::range;
use crate::{
    drawing::{
        canvas::{Align, Area, Canvas, Point, columns, largest},
        colour::{ALARM, BACKGROUND, BLUE, BLUE_TINT, GREY, GRID},
        font::{BODY, HEADING, SMALL},
        page::{CONTENT_X, Origin, Page},
        units::{Unit, counted},
    },
    records::{Entry, distinct, grouped},
    schema::Parity,
};

const BLOCK_GAP: f64 = 28.0;
/// Fewer rows than this are not worth a further block beside the first.
const LEAST_BLOCK_ROWS: usize = 12;

/// The sizes of a grid. Columns beyond the most go in a further grid.
struct Sizes {
    row_height: f64,
    /// The least and the most.
    cell_width: [f64; 2],
    most_columns: usize,
}

const FAILED: Sizes = Sizes { row_height: 80.0, cell_width: [400.0, 900.0], most_columns: 3 };
const PASSED: Sizes = Sizes { row_height: 23.0, cell_width: [128.0, 200.0], most_columns: 6 };

/// One row of a grid.
struct Case<'a> {
    name: String,
    ranks: String,
    checks: Vec<&'a Parity>,
}

fn column(parity: &Parity) -> [&str; 3] {
    [&parity.backend, &parity.transport, &parity.against]
}

pub fn draw(entries: &[Entry<Parity>]) -> Canvas {
    let origin = Origin::of(entries);
    let models = distinct(entries.iter().map(|it| it.model.as_str()));
    let cases = grouped(entries.iter().map(|it| &**it), |it| (it.case.clone(), it.model.clone()));
    let cases = Vec::from_iter(cases.into_iter().map(|checks| case(checks, models.len() > 1)));
    let headings = distinct(entries.iter().map(|it| column(it)));
    let equal = entries.iter().filter(|it| it.equal).count();
    let mut finding =
        format!("Equal in every bit: {equal} of {} made.", counted(entries.len(), "check"));
    let not_run = cases.len() * headings.len() - entries.len();
    if not_run > 0 {
        finding += &format!(" Not run: {not_run}.");
    }
    finding += " This holds for identical reduced gradients.";
    let mut page = Page::new("Parity across layouts, backends and transports", &finding, &origin);

    let (passed, failed): (Vec<_>, Vec<_>) =
        cases.iter().partition(|case| case.checks.iter().all(|it| it.equal));
    if !failed.is_empty() {
        page.warn(&format!("BITS DIFFER in {}.", counted(entries.len() - equal, "check")));
        grid(&mut page, &failed, &headings, &FAILED);
    }
    if !passed.is_empty() {
        grid(&mut page, &passed, &headings, &PASSED);
    }
    let method = "Each result is compared bit for bit with the reference over its column, and \
                  shows the start of its digest. It is measured, or simulated (sim.) by ranks that \
                  share a device.";
    let scope = "A trainer that adds gradients up in another order hands the optimizer other bits, \
                 and will get other bits back.";
    let steps = range(entries.iter().map(|it| it.steps.0 as f64), |it| Unit::Plain.show(it));
    let models = format!("{}. Steps in each case: {steps}.", models.join(", "));
    let kernels = entries.iter().flat_map(|it| it.kernels.iter().flatten().map(String::as_str));
    let kernels = distinct(kernels).join(", ");
    let notes = [("Method", method), ("Scope", scope), ("Model", &models), ("Products", &kernels)];
    page.finish(&notes, &origin)
}

fn case(checks: Vec<&Parity>, names_model: bool) -> Case<'_> {
    let first = checks[0];
    let layout = (!first.case.contains(&first.layout)).then_some(first.layout.as_str());
    let parts = [Some(first.case.as_str()), layout, names_model.then_some(first.model.as_str())];
    let name = Vec::from_iter(parts.into_iter().flatten()).join(", ");
    Case { name, ranks: counted(first.ranks.0, "rank"), checks }
}

/// Many cases go in blocks side by side, as far as the page is wide enough.
fn grid(page: &mut Page, cases: &[&Case], headings: &[[&str; 3]], sizes: &Sizes) {
    let name_width = largest(cases.iter().map(|it| BODY.width(&it.name))).min(330.0);
    let ranks_width = largest(cases.iter().map(|it| SMALL.width(&it.ranks)));
    let lead = name_width + ranks_width + 22.0;
    for headings in headings.chunks(sizes.most_columns) {
        let [least, most] = sizes.cell_width.map(|width| lead + width * headings.len() as f64);
        let fitting = ((CONTENT_X[1] - CONTENT_X[0] + BLOCK_GAP) / (least + BLOCK_GAP)) as usize;
        let blocks = fitting.min(cases.len().div_ceil(LEAST_BLOCK_ROWS)).max(1);
        let rows = cases.len().div_ceil(blocks);
        let (canvas, top) = (&mut page.canvas, page.y + 46.0);
        for (cases, [left, right]) in cases.chunks(rows).zip(columns(CONTENT_X, blocks, BLOCK_GAP))
        {
            let right = right.min(left + most);
            let places = columns([left + lead, right], headings.len(), 4.0);
            for ([backend, transport, against], &x_range) in headings.iter().zip(&places) {
                canvas.text(
                    x_range,
                    top - 33.0,
                    Align::Left,
                    HEADING,
                    &format!("{backend}, {transport}"),
                );
                canvas.text(x_range, top - 13.0, Align::Left, SMALL, &format!("against {against}"));
            }
            for (case, place) in cases.iter().zip(0..) {
                let y = top + sizes.row_height * f64::from(place);
                canvas.horizontal_line([left, right], y, GRID);
                canvas.text([left, left + name_width], y + 12.5, Align::Left, BODY, &case.name);
                canvas.text(
                    [left + name_width, left + lead - 10.0],
                    y + 12.5,
                    Align::Right,
                    SMALL,
                    &case.ranks,
                );
                for (heading, &x_range) in headings.iter().zip(&places) {
                    let area = Area::new(x_range, [y + 2.0, y + sizes.row_height - 1.0]);
                    cell(
                        canvas,
                        area,
                        case.checks.iter().copied().find(|it| column(it) == *heading),
                    );
                }
            }
        }
        page.y = top + sizes.row_height * rows as f64 + 10.0;
    }
}

/// The three outcomes differ in sign, words and lightness, as well as in colour.
fn cell(canvas: &mut Canvas, area: Area, check: Option<&Parity>) {
    const DASH: &[Point] = &[(-4.0, 0.0), (4.0, 0.0)];
    const TICK: &[Point] = &[(-5.0, 0.0), (-1.5, 4.0), (5.0, -5.0)];
    const CROSS: &[Point] = &[(-4.5, -4.5), (4.5, 4.5), (0.0, 0.0), (4.5, -4.5), (-4.5, 4.5)];
    let (ground, ink, sign) = match check.map(|it| it.equal) {
        None => (BACKGROUND, GREY, DASH),
        Some(true) => (BLUE_TINT, BLUE, TICK),
        Some(false) => (ALARM, BACKGROUND, CROSS),
    };
    let (x_range, y) = ([area.left + 23.0, area.right - 4.0], area.top + 10.5);
    canvas.fill(area, ground);
    canvas.line(
        &Vec::from_iter(sign.iter().map(|at| (area.left + 12.0 + at.0, y + at.1))),
        2.0,
        ink,
    );
    let Some(check) = check else { return canvas.text(x_range, y, Align::Left, SMALL, "not run") };
    let basis = if check.simulated { "sim." } else { "" };
    let style = if check.equal { SMALL } else { SMALL.coloured(BACKGROUND) };
    let before_basis = [x_range[0], x_range[1] - style.width(basis) - 3.0];
    if check.equal {
        canvas.text(before_basis, y, Align::Left, style, &check.short_digest());
    } else {
        let below = canvas.paragraph(before_basis, y - 9.0, 2, style.strong(), &check.verdict());
        let particulars = check.mismatch.as_ref().map(|it| it.particulars());
        let particulars = particulars.unwrap_or("The record names no tensor.".into());
        canvas.paragraph(x_range, below, 2, style, &particulars);
    }
    canvas.text(x_range, y, Align::Right, style, basis);
}
