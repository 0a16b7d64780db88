criteria:
  - name: asks-order-number
    rule: Ask the customer for their order number.
    contains: order number
    where: matches(lower(prompt), "order|parcel")
  - name: points-to-returns
    rule: Refer the customer to our returns page.
    contains: returns page
    where: matches(lower(prompt), "return|refund")
  - name: short
    max_words: 40
