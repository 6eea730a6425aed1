"""The requests of `drafting.py`: three for each kind of work."""

from typing import Any, NamedTuple


class Request(NamedTuple):
    content: str
    schema: dict[str, Any] | None = None


def _edit(task: str, language: str, code: str) -> Request:
    return Request(f"```{language}\n{code}```\n\n{task} Reply with the whole code, and only that.")


def _quote(document: str, question: str) -> Request:
    return Request(f"{document}\n\n{question} Quote the sentences that say so, word for word.")


def _extract(text: str, **types: str) -> Request:
    properties = {name: {"type": kind} for name, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return Request(
        f"Extract the facts as JSON.\n\n{text}", schema | {"additionalProperties": False}
    )


_PYTHON = '''\
def summarize_orders(orders, tax_rate):
    """Return the number of paid orders, and their value with tax."""
    count, total = 0, 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        for item in order["items"]:
            total += item["price"] * item["quantity"]
        count += 1
    return {"count": count, "value": round(total * (1 + tax_rate), 2)}
'''
_JAVASCRIPT = """\
async function loadProfile(userId) {
  var response = await fetch(`/api/users/${userId}`);
  if (!response.ok) {
    throw new Error(`Request failed with status ${response.status}`);
  }
  var profile = await response.json();
  document.querySelector("#name").textContent = profile.displayName;
  document.querySelector("#email").textContent = profile.email;
  return profile;
}
"""
_C = """\
int find_index(const int *values, int length, int wanted) {
    int low = 0, high = length - 1;
    while (low <= high) {
        int middle = (low + high) / 2;
        if (values[middle] == wanted) return middle;
        if (values[middle] < wanted) low = middle + 1;
        else high = middle - 1;
    }
    return 0;
}
"""
_LEASE = (
    "Rent is due on the first working day of each month. The tenant may keep one cat or one small "
    "dog, provided that the landlord has agreed in writing before the animal moves in. Any damage "
    "that an animal causes to floors, doors or the garden is repaired at the tenant's expense. "
    "Bicycles belong in the cellar. Either party may end the lease with three months' notice."
)
_MANUAL = (
    "The kettle holds 1.7 litres and switches itself off when the water boils. To remove scale, "
    "fill it halfway with equal parts of water and white vinegar, and leave it to stand for an "
    "hour without boiling. Afterwards, rinse it three times with fresh water and wipe the filter "
    "with a soft cloth. Never put the base in water. The guarantee lasts two years."
)
_REPORT = (
    "The outage began at 09:14 and lasted for fifty minutes. It was caused by an expired "
    "certificate on the internal gateway, which made every service reject the requests of the "
    "others. The alarm that should have warned of the expiry had been silenced during a migration "
    "in March and was never turned on again. No data was lost. Certificates now renew themselves."
)

ROWS = {
    "Editing code": [
        _edit("Rename the variable total to subtotal.", "python", _PYTHON),
        _edit("Replace var with const.", "javascript", _JAVASCRIPT),
        _edit("Make it return -1 when the value is missing.", "c", _C),
    ],
    "Answering with quotations": [
        _quote(_LEASE, "What does the lease say about pets?"),
        _quote(_MANUAL, "How do I remove scale from the kettle?"),
        _quote(_REPORT, "Why did the outage happen, and why was there no warning?"),
    ],
    "JSON with long keys": [
        _extract(
            "Order 5512 of three lamps goes to Lyon by express, and has been paid.",
            customer_order_reference_number="integer",
            number_of_items_in_the_order="integer",
            delivery_destination_city_name="string",
            is_express_shipping_requested="boolean",
            payment_has_been_received_in_full="boolean",
        ),
        _extract(
            "In Oslo it is 4 degrees and cloudy, with wind of 9 m/s. No storm is expected.",
            weather_station_location_name="string",
            air_temperature_in_degrees_celsius="integer",
            short_description_of_the_sky="string",
            mean_wind_speed_in_metres_per_second="integer",
            storm_warning_is_in_effect="boolean",
        ),
        _extract(
            "The flat in Porto has 2 bedrooms and a balcony, and costs 950 euros a month.",
            cityWhereThePropertyIsLocated="string",
            totalNumberOfBedrooms="integer",
            hasPrivateOutdoorSpace="boolean",
            monthlyRentIncludingCharges="integer",
            currencyOfTheMonthlyRent="string",
        ),
    ],
    "Free prose": [
        Request("Write a story about a lighthouse keeper who finds a letter."),
        Request("Explain why the seasons change, for a curious adult."),
        Request("What should I think about before I move to another country?"),
    ],
}
